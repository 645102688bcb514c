# yaml-language-server: $schema=../docs/job.schema.json
# S3T's run 033: run 026 with the largest encoder and 5,000 pieces. It has not been run at full size.
extends: lab-026.yaml
name: lab-033
model:
  encoder: PantagrueLLM/speech-large-114K
  vocabulary: 5000
report:
  references:
    - {name: Run 033, score: 25.10, set: lab-1-30s}
    - {name: Table 8, score: 25.2, margin: 0.4}
