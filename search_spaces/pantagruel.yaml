model.encoder:
  - PantagrueLLM/speech-base-1K
  - PantagrueLLM/speech-large-14K
  - PantagrueLLM/speech-large-114K
