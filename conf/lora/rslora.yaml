use_rslora: true
lora_alpha: 8
