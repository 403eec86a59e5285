"""Patches a language model, and generates with it:  python examples/generate.py [NAME_OR_FOLDER]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutlass_glu

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
tokenizer = AutoTokenizer.from_pretrained(name)

print(cutlass_glu.patch(model))

prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))
