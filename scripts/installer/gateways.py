"""Installs the proxies that the slow tests put in front of the engines."""

import apt
import packages
from cache import Cache

LITELLM = packages.environment("litellm", "the LiteLLM proxy", 900, ["litellm.txt"], base="python")


def prepare(cache: Cache) -> dict[str, str]:
    return {
        "ABREAST_TEST_LITELLM": str(cache.get(LITELLM) / "bin/litellm"),
        "ABREAST_TEST_NGINX": apt.program(cache, "nginx", "nginx", ["nginx-light"]),
    }
