"""RMSNorm with the SiLU gate that ends a recurrent mixer."""
