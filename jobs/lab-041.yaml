# yaml-language-server: $schema=../docs/job.schema.json
# S3T's run 041: run 026, which is not trained again, then 25,000 updates with masks in frequency too.
# It has not been run at full size.
extends: lab-026.yaml
name: lab-041
stages:
  run-026: {}
  frequency:
    train:
      max_updates: 25000
      freeze_encoder_updates: 0
      # S3T went on from update 44,000, at 3e-5. A stage has a fresh optimizer, and so needs a warm-up.
      learning_rate: 3e-5
      encoder_learning_rate: 3e-5
      schedule: three_stage
      warmup_updates: 500
      encoder_warmup_updates: 500
      hold_updates: 24000
      augment: {frequency_mask: 0.0013}   # 27 channels of 1,024, in one utterance of 20
report:
  references:
    - {name: Run 041, score: 25.95, set: lab-1-30s}
    - {name: Table 8, score: 24.0, margin: 0.4}
