# yaml-language-server: $schema=../docs/job.schema.json
# Translates Mboshi to French from a recogniser's units. Run mboshi-recogniser.yaml first, into the same store.
# docs/benchmarks.md has its scores.
name: mboshi-translator
data:
  corpus: /data/mboshi
  keep: [overlap]   # as ESPnet's recipe does
model:
  kind: translator
  init_from: mboshi-recogniser
  from_recogniser: units
  recogniser_dropout: 0.4
  adapter: {layers: 3, kernel: 7}
  decoder: {layers: 2, heads: 4, width: 128}
  vocabulary: 2000
  translation_ctc_weight: 0.4
train:
  effective_batch: 32
  max_epochs: 40
  learning_rate: 3e-3
  schedule: cosine
  weight_decay: 0.1
  augment: {time_mask: 0}
  select_by: chrf                   # BLEU on 200 short sentences is mostly noise
  average_checkpoints: 3
decode:
  ctc_weight: 0.3
cluster:
  micro_batch_seconds: 120
sweep:
  seeds: [1, 2, 3]
report:
  references:
    - {name: "ESPnet, filterbanks", score: 10.9, metric: bleu}
    - {name: "ESPnet, fused with HuBERT", score: 11.6, metric: bleu}
