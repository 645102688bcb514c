# yaml-language-server: $schema=../docs/job.schema.json
# A short search, for benchmarks/halving.py. docs/benchmarks.md has what halving saves on it.
name: prompts-search
data:
  corpus: /data/prompts-fr-en
  language: fr
model:
  kind: steno
  encoder: openai/whisper-tiny
  encoder_layer: 3
  units: characters
  case_and_punctuation: false
  reader: {layers: 2, heads: 0, block_kernel: 7, width: 128, feed_forward: 2, text_width: 64}
train:
  effective_batch: 8
  max_updates: 600
  freeze_encoder_updates: always
  augment: {time_mask: 0.05, time_mask_seconds: 0.08}
  select_by: cer
sweep:
  seeds: [1, 2]
  search: random
  configurations: 12
  halving: 3
  space:
    train.learning_rate: {log_uniform: [3e-4, 3e-2]}
    model.input_dropout: {uniform: [0, 0.4]}
    model.reader.layers: {integer: [1, 3]}
