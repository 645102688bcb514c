# yaml-language-server: $schema=../docs/job.schema.json
# S3T's best speech LLM: a frozen Llama-3.2-3B, which is gated, under an encoder that trains from the start.
# It has not been run.
extends: lab-phi-2.yaml
name: lab-llama
model:
  llm: meta-llama/Llama-3.2-3B-Instruct
train:
  warmup_updates: 2000
  learning_rate: 1e-5
  weight_decay: 0.01
  freeze_encoder_updates: 0
  encoder_learning_rate: 1e-5
  encoder_warmup_updates: 2000
  freeze_convolutions: false
  patience: 3
report:
  references:
    - {name: "S3T's run", score: 20.1, set: lab-1-30s}
