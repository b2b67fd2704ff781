"""Generation by vLLM servers, over HTTP. What runs beside a server imports neither torch nor vLLM."""
