from tests.admin.conftest import with_admin  # noqa: F401
