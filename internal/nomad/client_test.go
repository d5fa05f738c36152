package nomad

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"
)

func TestOnlyTheClientsReportMeansStopped(t *testing.T) {
	dead, running := &api.TaskState{State: "dead"}, &api.TaskState{State: "running"}
	for _, c := range []struct {
		status string
		tasks  map[string]*api.TaskState
		want   State
	}{
		{"complete", map[string]*api.TaskState{"a": dead}, Stopped},
		{"failed", map[string]*api.TaskState{"a": dead, "b": dead}, Stopped},
		{"failed", map[string]*api.TaskState{"a": dead, "b": running}, Running},
		{"failed", nil, Running},
		{"pending", nil, Running},
		{"running", map[string]*api.TaskState{"a": dead}, Running},
		{"lost", map[string]*api.TaskState{"a": dead}, Lost},
		{"unknown", map[string]*api.TaskState{"a": running}, Disconnected},
		{"a later release's", map[string]*api.TaskState{"a": dead}, Running},
	} {
		if got := stateOf(c.status, c.tasks); got != c.want {
			t.Errorf("%s with %d tasks: got %s, want %s", c.status, len(c.tasks), got, c.want)
		}
	}
}

func TestPipesAreNotRead(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	for key, config := range map[string]Config{
		"ipam.tokenFile":    {TokenFile: pipe},
		"ipam.tls.caFile":   {TLS: TLS{CAFile: pipe}},
		"ipam.tls.certFile": {TLS: TLS{CertFile: pipe}},
		"ipam.tls.keyFile":  {TLS: TLS{KeyFile: pipe}},
	} {
		if _, err := New(config); err == nil || !strings.HasPrefix(err.Error(), key) {
			t.Errorf("%s: got %v", key, err)
		}
	}
}

func TestEchoedTokenIsHidden(t *testing.T) {
	c := &Client{token: "hunter2"}
	err := c.do(t.Context(), "read", "read", func() error { return errors.Join(http.ErrSchemeMismatch, errors.New("X-Nomad-Token: hunter2")) })
	if err == nil || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("got %v", err)
	}
}

// The server stands in for a Nomad client that is shutting down, which lasts too short to be met on purpose.
func TestEmptyAnswersAreNoAnswers(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for name, value := range map[string]string{"Index": "0", "LastContact": "0", "KnownLeader": "false"} {
			w.Header().Set("X-Nomad-"+name, value)
		}
		switch {
		case r.Method == http.MethodPut:
			_, _ = io.WriteString(w, "null")
		case r.URL.Path == "/v1/vars", r.URL.Path == "/v1/allocations":
			_, _ = io.WriteString(w, "[]")
		case r.URL.Path == "/v1/status/leader":
			_, _ = io.WriteString(w, `""`)
		default:
			http.Error(w, "not found", http.StatusNotFound)
		}
	}))
	defer server.Close()
	c, err := New(Config{Address: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	c.once = true
	_, readErr := c.Read(t.Context(), "a")
	_, listErr := c.List(t.Context(), "a")
	_, writeErr := c.Write(t.Context(), "a", Variable{Items: map[string]string{"b": "c"}})
	_, putErr := c.Put(t.Context(), "a", map[string]string{"b": "c"})
	_, stateErr := c.State(t.Context(), "00000000-0000-4000-8000-000000000000")
	_, statesErr := c.States(t.Context())
	for request, err := range map[string]error{
		"Read": readErr, "List": listErr, "Write": writeErr, "Put": putErr, "State": stateErr, "States": statesErr,
	} {
		if !errors.Is(err, ErrUnreachable) || !strings.Contains(err.Error(), "the answer") {
			t.Errorf("%s: got %v", request, err)
		}
	}
}
