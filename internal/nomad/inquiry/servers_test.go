package inquiry

import (
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/nomad"
)

// servers is Nomad's API for variables, with no socket, so that a test can let minutes pass at once.
// test/mesh runs the same code against real ones.
type servers struct {
	t *testing.T
	// refusesDestroy is set for a token that lacks that right.
	refusesDestroy bool
	// busy makes every third request fail.
	busy bool

	mu        sync.Mutex
	variables map[string]api.Variable
	index     uint64
	// changed is closed at the next write.
	changed             chan struct{}
	requests, forLeader int
}

func newServers(t *testing.T) *servers {
	t.Helper()
	return &servers{t: t, variables: map[string]api.Variable{}, index: 1, changed: make(chan struct{})}
}

func (s *servers) connect() (*nomad.Client, error) {
	return nomad.ForOperator(&api.Config{Address: "http://nomad.invalid", HttpClient: &http.Client{Transport: s}}, nomad.Names{})
}

// answers returns the size of each answer's variable, by its path.
func (s *servers) answers() map[string]int {
	s.mu.Lock()
	defer s.mu.Unlock()
	sizes := map[string]int{}
	for path, v := range s.variables {
		if name, isAnswer := strings.CutPrefix(path, answersDir); isAnswer {
			sizes[name] = len(v.Items[replyItem])
		}
	}
	return sizes
}

// count returns the requests since the last call.
func (s *servers) count() (requests, forLeader int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests, forLeader = s.requests, s.forLeader
	s.requests, s.forLeader = 0, 0
	return requests, forLeader
}

func (s *servers) RoundTrip(r *http.Request) (*http.Response, error) {
	path := strings.TrimPrefix(r.URL.Path, "/v1/var/")
	query := r.URL.Query()
	after, _ := strconv.ParseUint(query.Get("index"), 10, 64)
	wait, _ := time.ParseDuration(query.Get("wait"))
	ctx, cancel := context.WithTimeout(r.Context(), wait)
	defer cancel()

	s.mu.Lock()
	defer s.mu.Unlock()
	for s.indexOf(path) <= after && ctx.Err() == nil {
		changed := s.changed
		s.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
	s.requests++
	if !query.Has("stale") {
		s.forLeader++
	}
	w := httptest.NewRecorder()
	w.Header().Set("X-Nomad-Index", strconv.FormatUint(s.indexOf(path), 10))
	w.Header().Set("X-Nomad-LastContact", "0")
	status, body := s.serve(r, path)
	w.WriteHeader(status)
	_, _ = w.Write(body)
	return w.Result(), r.Context().Err()
}

// indexOf is that of all variables if there is none at the path.
func (s *servers) indexOf(path string) uint64 {
	if v, exists := s.variables[path]; exists {
		return v.ModifyIndex
	}
	return s.index
}

func (s *servers) serve(r *http.Request, path string) (status int, body []byte) {
	v, exists := s.variables[path]
	body, _ = json.Marshal(v)
	cas := r.URL.Query().Get("cas")
	switch {
	case s.busy && s.requests%3 == 0:
		return http.StatusInternalServerError, nil
	case path == "/v1/vars":
		elsewhere := func(v api.Variable) bool { return !strings.HasPrefix(v.Path, r.URL.Query().Get("prefix")) }
		body, _ = json.Marshal(slices.DeleteFunc(slices.Collect(maps.Values(s.variables)), elsewhere))
		return http.StatusOK, body
	case r.Method == http.MethodGet && !exists:
		return http.StatusNotFound, nil
	case r.Method == http.MethodGet:
		return http.StatusOK, body
	case r.Method == http.MethodDelete && s.refusesDestroy:
		return http.StatusForbidden, nil
	case cas != "" && cas != strconv.FormatUint(v.ModifyIndex, 10):
		return http.StatusConflict, body
	}

	s.index++
	close(s.changed)
	s.changed = make(chan struct{})
	if r.Method == http.MethodDelete {
		delete(s.variables, path)
		return http.StatusNoContent, nil
	}
	var written api.Variable
	if err := json.NewDecoder(r.Body).Decode(&written); err != nil {
		s.t.Error(err)
	}
	if nomad.SizeOf(written.Items) > nomad.MaxSize {
		return http.StatusBadRequest, nil
	}
	written.ModifyIndex, written.ModifyTime = s.index, time.Now().UnixNano()
	s.variables[path] = written
	body, _ = json.Marshal(written)
	return http.StatusOK, body
}
