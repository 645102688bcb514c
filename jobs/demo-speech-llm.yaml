# yaml-language-server: $schema=../docs/job.schema.json
# A small speech LLM on the demo's synthetic speech, for two CPU cores. docs/benchmarks.md has its scores.
name: demo-speech-llm
data:
  corpus: ../platform/panurge/runner/demo_files/corpus
  keep: [overlap] # in so small a grammar, 58 training sentences contain a dev or test one
model:
  kind: speech_llm
  encoder: openai/whisper-small
  encoder_layer: 9
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  # A short prompt and few positions of speech, since each costs a pass through the LLM.
  system_prompt: ""
  instruction: Translate.
  projector: {stack_frames: 10, width: 512}
  tuning: lora
  lora: {rank: 8, alpha: 16, dropout: 0}
train:
  effective_batch: 8
  max_epochs: 4
  learning_rate: 1e-3
  schedule: cosine
  augment: {time_mask: 0}
  eval_every_epochs: 1
