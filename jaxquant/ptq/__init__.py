"""Post-training workflows: preparing weights, calibration and GPTQ."""
