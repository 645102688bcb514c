# yaml-language-server: $schema=../docs/job.schema.json
# S3T's speech LLM on Phi-2, with three seeds. It has not been run. docs/speech-llm.md lists what differs.
name: lab-phi-2
data:
  corpus: /data/mtedx/fr-en
  keep: [overlap]   # the whole official training set
  min_seconds: 1
  test:
    - {name: test}
    - {name: lab, min_seconds: 1, max_seconds: 30}
model:
  kind: speech_llm
  encoder: PantagrueLLM/speech-large-14K
  llm: microsoft/phi-2
  instruction: Translate the French speech to English.
  projector: {stack_frames: 5, width: 2048}
train:
  effective_batch: 8
  max_updates: 20000
  warmup_updates: 1000
  learning_rate: 1e-4
  weight_decay: 0
  augment: {time_mask: 0}
  patience: never
decode: {beam_size: 1}
sweep:
  seeds: [1, 2, 3]
