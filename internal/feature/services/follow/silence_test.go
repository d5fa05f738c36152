package follow

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"testing"
	"time"

	"nomad-bridge-cni/internal/nomad"
)

// A real server cannot be given variables that are days old.
func TestOnlyAbandonedReportsAreDeleted(t *testing.T) {
	ages := map[string]time.Duration{"gone": 2 * abandonedAfter, "idle": idleRenewalPeriod, "busy": 2 * abandonedAfter}
	const dir = channelDir + "nodes/00/"
	deleted := make(chan string, len(ages))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Nomad-Index", "7")
		w.Header().Set("X-Nomad-LastContact", "0")
		if r.Method == http.MethodDelete {
			deleted <- path.Base(r.URL.Path) + "?cas=" + r.URL.Query().Get("cas")
			w.WriteHeader(http.StatusNoContent)
			return
		}
		var list []map[string]any
		for node := range ages {
			list = append(list, map[string]any{"Path": dir + node, "ModifyIndex": 7})
		}
		_ = json.NewEncoder(w).Encode(list)
	}))
	defer server.Close()

	known := newInstances(kept{})
	running := instance("api", "one", "busy")
	known.register(nameOf(running), []nomad.Registration{running})
	known.setListed()
	connect := func() (*nomad.Client, error) { return nomad.New(nomad.Config{Address: server.URL, Once: true}) }
	e := newExchange(connect, known, nil, slog.Default())
	for node, age := range ages {
		e.note(dir+node, version{verdicts: verdicts{}, index: 7, written: time.Now().Add(-age)})
	}
	e.nextTidy = time.Time{}
	if err := e.open(); err != nil {
		t.Fatal(err)
	}
	if err := e.tidyIfDue(t.Context()); err != nil {
		t.Fatal(err)
	}
	close(deleted)
	var got []string
	for request := range deleted {
		got = append(got, request)
	}
	if !slices.Equal(got, []string{"gone?cas=7"}) || len(e.records) != 2 {
		t.Errorf("%q have been deleted, and %d records are left", got, len(e.records))
	}
}
