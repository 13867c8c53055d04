import pytest

from toolcell.policy.tool_names import is_named_like_read

READS = """
    get API-get-user API-retrieve-a-page browser_snapshot browser_take_screenshot git_log git_status
    git_diff_staged jira.searchIssues ListBuckets GET_ITEM s3/listObjectsV2 getHTTPStatus get_commit
    list_merge_requests slack_get_channel_history search_and_read get_settings list_updates
    issues_list conversations_history file_view list retrieve_page
"""
OTHERS = """
    get_or_create list_and_delete getOrCreateUser find_one_and_update search_replace get_and_frob
    frob_then_get get&frob mark_as_read set_status post_status API-post-page log_event clear_logs
    commit_diff create_snapshot git_fetch run_search query execute_query forget target_user listen
    get_delete2 get_dеlete browser_click 2fa _ complete_task_status fix_schema rebase_history
    rebuild_search_index redeploy_snapshot join_list leave_list mute_list
"""


@pytest.mark.parametrize("name", READS.split())
def test_a_name_like_a_read(name):
    assert is_named_like_read(name)


@pytest.mark.parametrize("name", OTHERS.split())
def test_any_other_name(name):
    assert not is_named_like_read(name)
