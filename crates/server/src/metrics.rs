//! What `/metrics` tells Prometheus.

use std::time::Duration;

use axum::http::StatusCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use ramet_manager::VmInfo;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = [(&'static str, String); 2];

pub struct Metrics {
    requests: Family<Labels, Counter>,
    phases: Family<Labels, Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        let latency = || Histogram::new(exponential_buckets(0.000_125, 2.0, 18));
        Self { requests: Family::default(), phases: Family::new_with_constructor(latency) }
    }

    pub fn answered(&self, api: &str, status: StatusCode) {
        self.requests
            .get_or_create(&[("api", api.into()), ("status", status.as_str().into())])
            .inc();
    }

    pub fn started(&self, operation: &str, vm: &VmInfo) {
        for (phase, micros) in &vm.timings_us {
            let labels = [("operation", operation.into()), ("phase", phase.clone())];
            self.phases
                .get_or_create(&labels)
                .observe(Duration::from_micros(*micros).as_secs_f64());
        }
    }

    /// `levels` holds the name, the description and the value of each gauge.
    pub fn render(&self, levels: &[(&str, &str, u64)]) -> String {
        let mut registry = Registry::with_prefix("ramet");
        registry.register("requests", "Requests answered", self.requests.clone());
        registry.register("clone_seconds", "Time to start a VM, by phase", self.phases.clone());
        for (name, help, value) in levels {
            let gauge = Gauge::<i64>::default();
            gauge.set((*value).try_into().unwrap_or(i64::MAX));
            registry.register(*name, *help, gauge);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string has room");
        text
    }
}
