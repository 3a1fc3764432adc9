apiVersion: v2
name: lockstep
description: A tensor-parallel LLM server on Ray whose streams survive the loss of a rank
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [llm, inference, ray]
