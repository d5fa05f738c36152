package nomad

import (
	"errors"
	"net/http"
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
