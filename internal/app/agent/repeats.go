package agent

import (
	"maps"
	"sync"
	"time"
)

// repeats keeps a warning that comes with every repair from filling the log. It is safe for concurrent use.
type repeats struct {
	mu     sync.Mutex
	logged map[string]time.Time
}

// isNews reports whether a text has not been logged lately, and if so notes that it now is.
func (r *repeats) isNews(text string, now time.Time) bool {
	const lately = 30 * time.Second
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.logged, func(_ string, at time.Time) bool { return now.Sub(at) >= lately })
	if _, repeated := r.logged[text]; repeated {
		return false
	}
	if r.logged == nil {
		r.logged = map[string]time.Time{}
	}
	r.logged[text] = now
	return true
}
