"""The methods with domain prompts: DoPrompt, EPVT, PLDG and fastprompt."""
