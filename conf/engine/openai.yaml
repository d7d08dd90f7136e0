_target_: evaluators.engines.openai.OpenAIEngine
