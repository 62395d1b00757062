locals {
  # Where boot/server.sh reports each snapshot in Cloud Logging.
  snapshot_log = "${var.name}-snapshots"
}

# A server can add a snapshot, but not read, replace or delete one.
resource "google_storage_bucket_iam_member" "snapshots" {
  count = var.snapshots == null ? 0 : 1

  bucket = var.snapshots.bucket
  role   = "roles/storage.objectCreator"
  member = module.node.service_account.member
}
