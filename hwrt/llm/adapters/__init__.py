"""LoRA adapters in the format of PEFT, merged into a model's weights as they are read."""
