package member

import (
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/model"
)

func TestAListCountsUntilPeersHaveReadALaterOne(t *testing.T) {
	list := func(job string, readBy time.Time) sentList {
		return sentList{[]model.Container{{Job: model.Job{ID: job}}}, readBy}
	}
	lists := []sentList{list("a", time.Unix(10, 0)), list("b", time.Unix(20, 0)), list("c", time.Time{})}
	for _, c := range []struct {
		now  int64
		jobs string
		read int
	}{{9, "abc", 0}, {10, "abc", 1}, {19, "abc", 1}, {20, "bc", 2}, {1000, "bc", 2}} {
		jobs, read := knownAt(lists, time.Unix(c.now, 0))
		var names []string
		for _, job := range jobs {
			names = append(names, job.Job.ID)
		}
		if strings.Join(names, "") != c.jobs || read != c.read {
			t.Errorf("at %d: got %q and %d read, want %q and %d", c.now, names, read, c.jobs, c.read)
		}
	}
}
