"""`keras-capsnet tune`."""

from argparse import Namespace

from keras_capsnet.cli import settings
from keras_capsnet.cli.train import print_run_summary
from keras_capsnet.tuning import search
from keras_capsnet.tuning.plan import SearchPlan


def run_command(options: Namespace) -> None:
    recipe, fixed = settings.load_recipe(options), settings.get_recipe_overrides(options)
    plan = SearchPlan.from_arguments(
        options.search, options.method, options.max_trials, options.seeds, fixed, recipe.task
    )
    if result := search.run_search(recipe, plan, options.out):
        directory, metrics = result
        print((directory / search.SUMMARY_FILE).read_text(encoding="utf-8"))
        print_run_summary(directory, metrics, recipe.task_spec.monitor)
