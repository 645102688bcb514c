# yaml-language-server: $schema=../docs/job.schema.json
# S3T's run 026, with three seeds. It has not been run at full size. docs/replication.md lists what still differs.
name: lab-026
data:
  corpus: /data/mtedx/fr-en
  keep: [overlap]   # the whole official training set
  min_seconds: 1
  test:
    - {name: test}
    - {name: lab, min_seconds: 1, max_seconds: 30}
model:
  kind: translator
  encoder: PantagrueLLM/speech-large-14K
  vocabulary: 1000
  decoder: {width: 1024}
train:
  effective_batch: 8
  max_updates: 80000
  warmup_updates: 4000
  freeze_encoder_updates: 5000
  # One rate for all, with no warm-up at unfreezing, where the other has decayed to 8.9e-5. Divergence detection may lower it.
  learning_rate: 1e-4
  encoder_learning_rate: 8.9e-5
  encoder_warmup_updates: 0
  freeze_convolutions: false
  augment: {time_mask: 0.0008}       # what its mask_time_prob of 0.05 comes to
  eval_every_updates: 2000
  patience: 4
sweep:
  seeds: [1, 2, 3]
report:
  references:
    - {name: Run 026, score: 26.12, set: lab-1-30s}
    - {name: "Run 043, the same again", score: 24.78, set: lab-1-30s}
    - {name: "Run 049, another seed", score: 23.84, set: lab-1-30s}
    - {name: Table 8, score: 24.0, margin: 0.4}
