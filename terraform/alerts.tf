# Turns the errors that the servers write to Cloud Logging into notifications.

locals {
  certificate_log = "${var.name}-certificates"
  channels        = concat(var.notification_channels, try(var.snapshots.notification_channels, []))
  notifies        = length(local.channels) > 0
}

resource "google_monitoring_alert_policy" "certificate_expiring" {
  count = local.notifies ? 1 : 0

  project               = var.project_id
  display_name          = "A certificate of ${var.name}'s Consul servers is about to expire"
  combiner              = "OR"
  notification_channels = distinct(local.channels)

  conditions {
    display_name = "An error in the log ${local.certificate_log}"

    condition_matched_log {
      filter = "log_id(\"${local.certificate_log}\") AND severity>=ERROR"
    }
  }

  # The API demands a rate limit of a log alert. An hour joins the servers' daily reports into one.
  alert_strategy {
    notification_rate_limit {
      period = "3600s"
    }
  }
}

resource "google_monitoring_alert_policy" "snapshot_failed" {
  count = local.notifies && var.snapshots != null ? 1 : 0

  project               = var.project_id
  display_name          = "A Consul snapshot of ${var.name} failed"
  combiner              = "OR"
  notification_channels = distinct(local.channels)

  conditions {
    display_name = "An error in the log ${local.snapshot_log}"

    condition_matched_log {
      filter = "log_id(\"${local.snapshot_log}\") AND severity>=ERROR"
    }
  }

  # The API demands a rate limit of a log alert. An hour is the default schedule.
  alert_strategy {
    notification_rate_limit {
      period = "3600s"
    }
  }
}
