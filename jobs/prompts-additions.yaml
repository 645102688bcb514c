# yaml-language-server: $schema=../docs/job.schema.json
# A pretrained decoder beside one from scratch, on the French prompts. docs/benchmarks.md has the table.
name: prompts-additions
data:
  corpus: /data/prompts/fr-en
  keep: [overlap]
model:
  encoder: google/embeddinggemma-2
  encoder_layer: [0, 3, 6, 9, 12]
train:
  effective_batch: 12
  schedule: cosine
  freeze_encoder_updates: always
  augment: {time_mask: 0.1, time_mask_seconds: 0.08, frequency_mask: 0.1}
  select_by: chrf
sweep:
  seeds: [1, 2]
  space:
    variants:
      - name: plain
        model: {kind: translator, adapter.layers: 2, decoder: {layers: 2, heads: 4, width: 256}, ctc_weight: 0.3, vocabulary: 300}
        train: {max_epochs: 40, learning_rate: 1.5e-3, eval_every_epochs: 4}
      - name: t5
        model: {kind: translator, adapter.layers: 2, text_decoder: google/flan-t5-small, ctc_weight: 0.3}
        train: {max_epochs: 20, learning_rate: 1e-3, text_learning_rate: 5e-4, eval_every_epochs: 4}
