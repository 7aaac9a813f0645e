from tests.docs_data.recipes import prepare

__all__ = ["prepare"]
