"""OpenAI's API, with the additions that clients of SGLang and vLLM-Omni expect."""
