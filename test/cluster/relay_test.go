package cluster

import (
	"bytes"
	"context"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// fault is what a relay does to requests. Of the writes, it disturbs only those of leases.
type fault int32

const (
	none fault = iota
	// silence answers nothing.
	silence
	// loseOneAnswer passes the next write on, and reports that it failed.
	loseOneAnswer
	// loseAnswers passes writes on, and never answers them.
	loseAnswers
	// holdWrites keeps writes for deliver, and never answers them.
	holdWrites
)

// relay stands between the plugin and a real server, to count and to disturb.
type relay struct {
	// key is the ipam member that leads to the relay.
	key             string
	requests, bytes atomic.Int64
	// stale counts the requests that any server may answer.
	stale atomic.Int64
	fault atomic.Int32

	server http.Handler
	mutex  sync.Mutex
	held   []*http.Request
}

func (s *site) relay(server *agent.Agent) *relay {
	target, err := url.Parse(server.URL())
	s.Must(err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = &http.Transport{} // no proxy from the environment
	listener, err := (&net.ListenConfig{}).Listen(s.T.Context(), "tcp", lab.RouterV4+":0")
	s.Must(err)
	r := &relay{key: `"address": "http://` + listener.Addr().String() + `"`, server: proxy}
	front := &http.Server{Handler: r}
	go func() { _ = front.Serve(listener) }()
	s.T.Cleanup(func() { _ = front.Close() })
	return r
}

func (r *relay) set(f fault) { r.fault.Store(int32(f)) }

func (r *relay) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	r.requests.Add(1)
	if req.URL.Query().Has("stale") {
		r.stale.Add(1)
	}
	body, _ := io.ReadAll(req.Body)
	detached := req.Clone(context.WithoutCancel(req.Context()))
	detached.Body = io.NopCloser(bytes.NewReader(body))
	switch f := fault(r.fault.Load()); {
	case f == silence:
	case f == none || req.Method == http.MethodGet || !strings.Contains(req.URL.Path, "/blocks/"):
		answer := r.pass(detached)
		r.bytes.Add(int64(len(body) + answer.Body.Len()))
		maps.Copy(w.Header(), answer.Header())
		w.WriteHeader(answer.Code)
		_, _ = answer.Body.WriteTo(w)
		return
	case f == loseOneAnswer:
		r.set(none)
		r.pass(detached)
		http.Error(w, "leadership lost while committing log", http.StatusInternalServerError)
		return
	case f == loseAnswers:
		r.pass(detached)
	case f == holdWrites:
		r.mutex.Lock()
		r.held = append(r.held, detached)
		r.mutex.Unlock()
	}
	<-req.Context().Done()
}

func (r *relay) pass(req *http.Request) *httptest.ResponseRecorder {
	answer := httptest.NewRecorder()
	r.server.ServeHTTP(answer, req)
	return answer
}

// deliver sends the oldest held write at last, drops the rest, and returns the
// server's status.
func (r *relay) deliver() int {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if len(r.held) == 0 {
		return 0
	}
	oldest := r.held[0]
	r.held = nil
	return r.pass(oldest).Code
}
