"""`primus data prepare`."""

import json
from argparse import Namespace

from primus_core.config.load import load_experiment
from primus_core.data import prepare as tokenizing
from primus_core.data.indexed import count_documents, read_tokens
from primus_core.data.sources import find_sources
from primus_core.files import shown
from primus_core.terminal import print_table


def prepare(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    if experiment.data.mock:
        raise experiment.error("mock data needs no preparing", "data.mock")
    sources = find_sources(experiment)
    made = tokenizing.prepare(sources, experiment.data.text_field)
    found = [
        {
            "source": source.name,
            "tokens": len(read_tokens(source.tokens.prefix)),
            "documents": count_documents(source.tokens.prefix),
            "status": "tokenized" if source in made else "cached" if source.texts else "read directly",
            "prefix": source.tokens.prefix,
        }
        for source in sources.train + sources.eval
    ]
    if arguments.json:
        print(json.dumps(found, indent=2))
        return
    rows = [
        (
            f"{each['source']}",
            f"{each['tokens']:,}",
            f"{each['documents']:,}",
            f"{each['status']}",
            shown(f"{each['prefix']}.bin"),
        )
        for each in found
    ]
    print_table(("source", "tokens", "documents", "status", "file"), rows, right=(1, 2))
