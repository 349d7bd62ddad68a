from support.doc_setup.field import prepare_command

__all__ = ["prepare_command"]
