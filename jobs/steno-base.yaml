# yaml-language-server: $schema=../docs/job.schema.json
# Sténo v1 base, after its model card. It has not been run at full size: the model card gives 38 hours on an L40S.
# The model card says neither how long its four stages were, nor in what order the labelled hours came. Those are our
# choice; the rate, the batch and the masks are those of its sister models.
# Each directory is a download as it unpacks, except the two that jobs/labelling/ makes.
name: steno-base
data:
  corpus:                              # labelled by people
    - /data/steno/mls-punctuated
    - /data/steno/common-voice
    - /data/steno/voxpopuli
    - {path: /data/steno/fleurs, repeat: 5}
    - /data/steno/african-accented
    - /data/steno/mediaspeech
  language: fr
  dev: /data/steno/fleurs
  test:
    - /data/steno/fleurs
    - {path: /data/steno/mls, first: 2000}
    - {path: /data/steno/common-voice, first: 2000}
    - {path: /data/steno/voxpopuli, first: 2000}
    - {path: /data/steno/african-accented, first: 2000}
model:
  kind: steno
  encoder: google/embeddinggemma-2
  # Pinned, or a new commit on the Hub would have large train base again. We tested this one; the model card has 914f7f8.
  encoder_revision: f9972ac22e696a105c482202646979e33e4b5a1e
  vocabulary: 30000
train:
  effective_batch_seconds: 1000
  max_epochs: 3
  learning_rate: 3e-4                  # the tower's is a thirtieth
  warmup_updates: 500
  freeze_encoder_updates: 2000
  encoder_warmup_updates: 500
  tune_encoder_layers: 2
  patience: never
stages:
  human: {}
  granary:
    data:
      corpus:
        - /data/steno/mls-punctuated
        - /data/steno/common-voice
        - /data/steno/voxpopuli
        - {path: /data/steno/fleurs, repeat: 5}
        - /data/steno/african-accented
        - /data/steno/mediaspeech
        - /data/steno/granary
  yodas:
    data:
      corpus:                          # 3,205 hours
        - /data/steno/mls-punctuated
        - /data/steno/common-voice
        - /data/steno/voxpopuli
        - {path: /data/steno/fleurs, repeat: 5}
        - /data/steno/african-accented
        - /data/steno/mediaspeech
        - /data/steno/granary
        - /data/steno/yodas
  last: {}
