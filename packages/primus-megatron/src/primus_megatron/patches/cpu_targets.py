"""What stands in for CUDA when Megatron runs on a CPU. The stand-ins themselves are in `cpu.py`."""

from primus_core.backend import Replace


def _each(owner: str, names: str, make: str) -> list[Replace]:
    return [Replace(owner + name, f"primus_megatron.patches.cpu:{make}") for name in names.split()]


CPU_TARGETS = (
    *_each("torch:", "tensor as_tensor empty zeros ones full arange rand randn randint eye", "on_cpu"),
    *_each("torch:", "empty_like zeros_like ones_like full_like Tensor.to", "on_cpu"),
    *_each("torch:", "Tensor.cuda Tensor.pin_memory nn.Module.cuda", "unmoved"),
    *_each("torch:", "Tensor.type", "cuda_type_name"),
    *_each("torch:", "Tensor.record_stream", "nothing"),
    *_each("torch.nn.functional:", "embedding", "fp32_table"),
    *_each("torch.cuda:", "current_device", "current_device"),
    *_each("torch.cuda:", "device_count", "one"),
    *_each("torch.cuda:", "is_available", "no"),  # PYTORCH_NVML_BASED_CUDA_CHECK has it ask for that count
    *_each(
        "torch.cuda:", "set_device synchronize empty_cache reset_peak_memory_stats manual_seed_all", "nothing"
    ),
    *_each("torch.cuda:", "is_current_stream_capturing nvtx.range_push nvtx.range_pop", "nothing"),
    *_each(
        "torch.cuda:", "memory_allocated max_memory_allocated memory_reserved max_memory_reserved", "zero"
    ),
    *_each("torch.cuda:", "current_stream default_stream", "stream"),
    *_each("torch.cuda:", "Stream Event", "stream_class"),
    *_each("torch.cuda:", "stream", "no_context"),
    *_each("torch.cuda:", "manual_seed", "manual_seed"),
    *_each("torch.cuda:", "get_rng_state", "get_rng_state"),
    *_each("torch.cuda:", "set_rng_state", "set_rng_state"),
    *_each("megatron.core.tensor_parallel.random:", "_get_cuda_rng_state", "get_rng_state"),
    *_each("megatron.core.tensor_parallel.random:", "_set_cuda_rng_state", "set_rng_state"),
    *_each("megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp:", "torch", "only_cpu_devices"),
    *_each("megatron.training.arguments:", "get_device_arch_version", "one"),
    *_each("megatron.training.training:", "initialize_megatron", "allow_no_cuda"),
    *_each("megatron.training.training:", "warmup_training_kernels", "nothing"),
    *_each(
        "megatron.core.models.common.embeddings.rotary_pos_embedding:",
        "RotaryEmbedding._get_cached_emb",
        "uncached",
    ),
)
