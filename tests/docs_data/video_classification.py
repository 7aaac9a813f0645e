from tests.docs_data.video import prepare

__all__ = ["prepare"]
