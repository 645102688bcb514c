# yaml-language-server: $schema=../docs/job.schema.json
# Sténo on a very small corpus: 17 minutes of French telephone prompts. docs/benchmarks.md has its scores.
name: prompts-steno
data:
  corpus: /data/prompts-fr-en
  language: fr
model:
  kind: steno
  encoder: google/embeddinggemma-2
  units: characters
  case_and_punctuation: false
  reader: {layers: 4, heads: 0, block_kernel: 7, width: 256, feed_forward: 2, text_width: 128}
  input_dropout: 0.2
train:
  effective_batch: 8
  max_epochs: 40
  learning_rate: 2e-3
  freeze_encoder_updates: always
  # On the tower's output, so that its states are computed once.
  augment: {time_mask: 0.1, time_mask_seconds: 0.08, frequency_mask: 0.1, speeds: [0.9, 1.0, 1.1]}
  select_by: cer                    # WER on 53 short sentences is mostly noise
sweep:
  seeds: [1, 2]
