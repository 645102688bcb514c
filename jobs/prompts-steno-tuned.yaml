# yaml-language-server: $schema=../docs/job.schema.json
# prompts-steno, which is not trained again, then a short stage of the model card's recipe.
extends: prompts-steno.yaml
name: prompts-steno-tuned
stages:
  frozen: {}
  tuned:
    train:
      max_epochs: 3
      learning_rate: 3e-4            # and a thirtieth of that for the tower's top two layers
      freeze_encoder_updates: 20
      eval_every_epochs: 1
      augment: null                  # back to Sténo's default: SpecAugment on the log-mel
sweep:
  seeds: [1]
