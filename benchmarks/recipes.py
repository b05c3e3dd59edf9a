"""How many lines of vLLM's recipes pass `baton serve --dry-run`, with a config for each model."""

import argparse
import json
import logging
import shutil
import tempfile
from pathlib import Path

from tests.support.recipes import RECIPES, run_baton, words_of


def dry_run(recipe, configs, quant_configs):
    with tempfile.TemporaryDirectory() as temporary:
        folder, name = Path(temporary), f"{recipe['config']}.json"
        config = json.loads((configs / name).read_text())
        if "context" in recipe:
            config["max_position_embeddings"] = recipe["context"]
        (folder / "config.json").write_text(json.dumps(config))
        if quant_configs and (quant_configs / name).exists():
            shutil.copy(quant_configs / name, folder / "hf_quant_config.json")
        words = words_of(recipe, folder)
        words[next(at for at, word in enumerate(words) if "/" in word)] = temporary
        return run_baton("serve", "--dry-run", "--gpu-memory", recipe["gpu"], *words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="A folder of config.json as OWNER--MODEL.json.")
    parser.add_argument(
        "quant_configs", type=Path, nargs="?", help="Likewise, hf_quant_config.json."
    )
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    passed = fitting = 0
    for name, recipe in RECIPES.items():
        output, error = dry_run(recipe, arguments.configs, arguments.quant_configs)
        verdict = next((row for row in output.splitlines() if row.startswith("Fits")), "")
        print(f"{name}: {error or ' '.join(verdict.split())}", flush=True)
        passed += not error
        fitting += verdict.endswith("yes")
    mistyped = sum("mistyped" in recipe for recipe in RECIPES.values())
    headless = sum("--headless" in recipe["line"] for recipe in RECIPES.values())
    print(f"{passed} of {len(RECIPES)} pass, and {fitting} fit.")
    print(f"{mistyped} are mistyped, and {headless} start no server in vLLM: they are headless.")


if __name__ == "__main__":
    main()
