import textwrap

from kerasish.migrate.command import migrated
from kerasish.migrate.documents import Script


def migrate(source, era=None):
    """Return the new source and the notes, having checked that a second run changes nothing."""
    [(data, notes)] = migrated([Script(textwrap.dedent(source).encode())], era)
    [(again, _)] = migrated([Script(data)], era)
    assert again == data
    return data.decode(), notes


def run(source, era=None):
    """Migrate a program, which must leave nothing to do by hand, and return its variables after a run."""
    new, notes = migrate(source, era)
    assert [note for note in notes if note.left] == []
    assert "tensorflow" not in new and "from keras " not in new and "from keras." not in new
    variables = {"__name__": "__main__"}
    exec(compile(new, "migrated.py", "exec"), variables)
    return variables
