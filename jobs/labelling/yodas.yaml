# yaml-language-server: $schema=../../docs/job.schema.json
# The YouTube hours of jobs/steno-base.yaml, after Sténo's model card. It has not been run with these teachers.
# The model card gives no threshold for confidence: that is our default.
name: yodas
label:
  language: fr
  recordings: /data/raw/yodas-fr
  output: /data/steno/yodas
  teachers: [openai/whisper-large-v3, Qwen/Qwen3-ASR-1.7B-hf]
  max_cer: 0.2
  held_out:
    - /data/steno/fleurs
    - /data/steno/mls
    - /data/steno/common-voice
    - /data/steno/voxpopuli
    - /data/steno/african-accented
