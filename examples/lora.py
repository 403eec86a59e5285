"""Fine-tunes a patched model with LoRA, on one sentence:  python examples/lora.py [NAME_OR_FOLDER]"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutlass_glu

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["gate_proj", "up_proj"])).train()

print(len(cutlass_glu.patch(model).patched), "blocks fused")

sentence = "The lighthouse keeper's parrot was called Admiral Biscuit."
tokens = AutoTokenizer.from_pretrained(name)(sentence, return_tensors="pt").input_ids.to(device)
optimizer = torch.optim.AdamW([tensor for tensor in model.parameters() if tensor.requires_grad], lr=1e-3)
for _ in range(8):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
