# yaml-language-server: $schema=../docs/job.schema.json
# Two small frozen encoders x three seeds, translating 4 hours of Mboshi to French. docs/benchmarks.md has its report.
name: mboshi-fr
data:
  corpus: /data/mboshi
  keep: [overlap]   # as its published scores do
model:
  kind: translator
  adapter: {layers: 2, stack_frames: 4}
  decoder: {layers: 2, heads: 4, width: 128}
  ctc_weight: 0.3
  vocabulary: 500
train:
  effective_batch: 16
  max_epochs: 14
  learning_rate: 2.5e-3
  schedule: cosine
  freeze_encoder_updates: always
  augment: {time_mask: 0.05, time_mask_seconds: 0.08}
sweep:
  seeds: [1, 2, 3]
  space:
    model:
      - {encoder: openai/whisper-tiny, encoder_layer: 3}
      - {encoder: openai/whisper-small, encoder_layer: 7}
report:
  references:                       # Bansal et al., 2019. We have not checked how they tokenise for BLEU.
    - {name: "Bansal 2019, scratch", score: 3.5}
    - {name: "Bansal 2019, with ASR", score: 7.1}
