# From the vendors' datasheets. Rates are dense, and those of links are for one GPU in one direction.
# Where a card does not fix the network, it is one 400 Gb/s adapter for each GPU, or what such machines usually have.
a100: {card: A100, memory_gib: 80, bf16_tflops: 312, memory_gb_s: 2039, link_gb_s: 300, network_gb_s: 25}
a100-40gb: {card: A100 40GB, memory_gib: 40, bf16_tflops: 312, memory_gb_s: 1555, link_gb_s: 300, network_gb_s: 25}
a100-pcie: {card: A100 PCIe, memory_gib: 80, bf16_tflops: 312, memory_gb_s: 1935, link_gb_s: 32, network_gb_s: 25}
a100-pcie-40gb: {card: A100 PCIe 40GB, memory_gib: 40, bf16_tflops: 312, memory_gb_s: 1555, link_gb_s: 32, network_gb_s: 25}
# The runtime takes less of a lone card. GeForce rates are those with fp32 accumulation.
rtx3090: {card: RTX 3090, memory_gib: 24, reserved_gib: 2, bf16_tflops: 71, memory_gb_s: 936, link_gb_s: 32, network_gb_s: 1.25}
rtx4090: {card: RTX 4090, memory_gib: 24, reserved_gib: 2, bf16_tflops: 165, fp8_tflops: 330, memory_gb_s: 1008, link_gb_s: 32, network_gb_s: 1.25}
a10: {card: A10, memory_gib: 22.5, reserved_gib: 2, bf16_tflops: 125, memory_gb_s: 600, link_gb_s: 32, network_gb_s: 12.5}
a10g: {card: A10G, memory_gib: 22.5, reserved_gib: 2, bf16_tflops: 70, memory_gb_s: 600, link_gb_s: 32, network_gb_s: 12.5}
l4: {card: L4, memory_gib: 22.5, reserved_gib: 2, bf16_tflops: 121, fp8_tflops: 242, memory_gb_s: 300, link_gb_s: 32, network_gb_s: 12.5}
l40s: {card: L40S, memory_gib: 45, bf16_tflops: 362, fp8_tflops: 733, memory_gb_s: 864, link_gb_s: 32, network_gb_s: 25}
h100: {card: H100, memory_gib: 79.6, bf16_tflops: 989, fp8_tflops: 1979, memory_gb_s: 3350, link_gb_s: 450, <<: &hopper {hopper_kernels: true, attention_efficiency: 0.43, recurrence_share: 0.29}}
h100-pcie: {card: H100 PCIe, memory_gib: 79.6, bf16_tflops: 756, fp8_tflops: 1513, memory_gb_s: 2000, link_gb_s: 64, <<: *hopper}
h100-nvl: {card: H100 NVL, memory_gib: 93.6, bf16_tflops: 835, fp8_tflops: 1671, memory_gb_s: 3900, link_gb_s: 64, <<: *hopper}
h800: {card: H800, memory_gib: 79.6, bf16_tflops: 989, fp8_tflops: 1979, memory_gb_s: 3350, link_gb_s: 200, <<: *hopper}
h200: {card: H200, memory_gib: 140.4, bf16_tflops: 989, fp8_tflops: 1979, memory_gb_s: 4800, link_gb_s: 450, <<: *hopper}
h200-nvl: {card: H200 NVL, memory_gib: 140.4, bf16_tflops: 835, fp8_tflops: 1671, memory_gb_s: 4800, link_gb_s: 64, <<: *hopper}
b200: {card: B200, memory_gib: 179, bf16_tflops: 2250, fp8_tflops: 4500, memory_gb_s: 8000, link_gb_s: 900}
# Within one NVL72 rack, where NVLink also joins the nodes.
gb200: {card: GB200, memory_gib: 185, bf16_tflops: 2500, fp8_tflops: 5000, memory_gb_s: 8000, link_gb_s: 900, network_gb_s: 900, gpus_per_node: 4}
mi300x: {card: MI300X, vendor: amd, memory_gib: 192, bf16_tflops: 1307, fp8_tflops: 2615, memory_gb_s: 5300, link_gb_s: 448}
mi325x: {card: MI325X, vendor: amd, memory_gib: 256, bf16_tflops: 1307, fp8_tflops: 2615, memory_gb_s: 6000, link_gb_s: 448}
mi355x: {card: MI355X, vendor: amd, memory_gib: 288, bf16_tflops: 2517, fp8_tflops: 5033, memory_gb_s: 8000, link_gb_s: 538}
