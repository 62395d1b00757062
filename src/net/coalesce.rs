//! Sends one request for several callers that want the same.

use std::{collections::HashMap, future::pending, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;

type Requests<K, V> = Arc<Mutex<HashMap<K, watch::Receiver<Option<V>>>>>;

pub struct Coalescer<K, V>(Requests<K, V>);

/// Callers join a request until its `Joinable` is dropped.
///
/// A request that drops its `Joinable` before sending gives each caller a result that is newer than the call.
pub struct Joinable<K: Hash + Eq, V> {
    requests: Requests<K, V>,
    key: K,
}

impl<K: Hash + Eq, V> Drop for Joinable<K, V> {
    fn drop(&mut self) {
        self.requests.lock().remove(&self.key);
    }
}

impl<K, V> Default for Coalescer<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Hash + Eq + Clone, V: Clone + Send + Sync + 'static> Coalescer<K, V> {
    /// Joins the request for `key`, or starts it as a task, which runs to its end even if every caller leaves.
    ///
    /// The new task runs after the tasks that are already awake, so callers woken by one timer share one request.
    pub async fn run<F>(&self, key: K, request: impl FnOnce(Joinable<K, V>) -> F) -> V
    where
        F: Future<Output = V> + Send + 'static,
    {
        let mut result = self.join_or_start(key, request);
        if let Ok(sent) = result.wait_for(Option::is_some).await
            && let Some(value) = &*sent
        {
            return value.clone();
        }
        // Only the end of the runtime stops the task early.
        pending().await
    }

    fn join_or_start<F>(
        &self,
        key: K,
        request: impl FnOnce(Joinable<K, V>) -> F,
    ) -> watch::Receiver<Option<V>>
    where
        F: Future<Output = V> + Send + 'static,
    {
        let mut requests = self.0.lock();
        if let Some(result) = requests.get(&key) {
            return result.clone();
        }
        let (sender, result) = watch::channel(None);
        requests.insert(key.clone(), result.clone());
        // `request` may drop its `Joinable` at once, which takes the lock.
        drop(requests);
        let request = request(Joinable {
            requests: self.0.clone(),
            key,
        });
        tokio::spawn(async move { drop(sender.send(Some(request.await))) });
        result
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use tokio::task::yield_now;

    use super::*;

    /// The numbers of the requests that served three callers, of which the last comes while the first is under way.
    async fn served_by(joinable_to_the_end: bool) -> [u32; 3] {
        let (coalescer, sent) = (Coalescer::default(), Arc::new(AtomicU32::new(0)));
        let (finish, finished) = watch::channel(false);
        let ask = || {
            let (sent, mut finished) = (sent.clone(), finished.clone());
            coalescer.run((), move |joinable| async move {
                let _kept = joinable_to_the_end.then_some(joinable);
                let number = sent.fetch_add(1, Ordering::Relaxed);
                let _ = finished.wait_for(|&finished| finished).await;
                number
            })
        };
        let late = async {
            while sent.load(Ordering::Relaxed) == 0 {
                yield_now().await;
            }
            finish.send_replace(true);
            ask().await
        };
        tokio::join!(ask(), ask(), late).into()
    }

    #[tokio::test]
    async fn a_late_caller_joins_only_a_request_that_allows_it() {
        assert_eq!(served_by(false).await, [0, 0, 1]);
        assert_eq!(served_by(true).await, [0, 0, 0]);
    }
}
