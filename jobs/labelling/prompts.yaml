# yaml-language-server: $schema=../../docs/job.schema.json
# Two small teachers on 23 minutes of French prompts. benchmarks/labelling.py runs it against the human transcripts.
name: prompts-labelled
label:
  language: fr
  recordings: /data/prompts-fr-en/clips
  held_out: /data/prompts-fr-en
  teachers: [openai/whisper-base, openai/whisper-small]
  punctuation: HuggingFaceTB/SmolLM2-360M-Instruct
