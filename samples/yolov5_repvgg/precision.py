"""Mixed precision, on the devices where it is faster than float32."""

import torch


def mixed_precision(device: torch.device) -> torch.autocast:
    # Emulated bfloat16 is slower than float32, so only use it where the hardware has it.
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=native)
