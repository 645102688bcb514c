# yaml-language-server: $schema=../docs/job.schema.json
# What each addition gives a translator on Mboshi, in 12 epochs. docs/benchmarks.md has the table.
# Run mboshi-recogniser.yaml first, into the same store.
name: mboshi-additions
data:
  corpus: /data/mboshi
  keep: [overlap]
model:
  kind: translator
  encoder: google/embeddinggemma-2
  encoder_layer: [4, 5, 6]
  adapter: {layers: 3, kernel: 7, stack_frames: 2}
  decoder: {layers: 2, heads: 4, width: 128}
  vocabulary: 2000
  ctc_weight: 0.3
  translation_ctc_weight: 0.3
train:
  effective_batch: 32
  max_epochs: 12
  learning_rate: 3e-3
  schedule: cosine
  weight_decay: 0.1
  freeze_encoder_updates: always
  augment: {time_mask: 0}
  select_by: chrf
  eval_every_epochs: 3
cluster:
  micro_batch_seconds: 120
sweep:
  seeds: [1, 2]
  space:
    variants:
      - {name: plain, model.translation_ctc_weight: 0, model.adapter.kernel: 0}
      - {name: aligned}
      - {name: states, model.init_from: mboshi-recogniser}
      - name: units
        model: {init_from: mboshi-recogniser, from_recogniser: units, recogniser_dropout: 0.4, adapter.stack_frames: 1}
      - name: t5
        model: {init_from: mboshi-recogniser, from_recogniser: units, recogniser_dropout: 0.4, adapter.stack_frames: 1}
        model.text_decoder: google-t5/t5-small
        model.adapter.layers: 1
        train.learning_rate: 1e-3
        train.text_learning_rate: 5e-4
      - {name: log-mel, model.fuse: [log-mel]}
