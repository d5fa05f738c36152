package serve

import (
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"os"
	"time"

	"nomad-bridge-cni/internal/feature/services"
)

// statusSocket serves services.ResolverSocket.
type statusSocket struct {
	log      *slog.Logger
	status   func() services.ResolverStatus
	listener *net.UnixListener
}

// ensure listens, unless it does so already and the socket's file is still there.
func (s *statusSocket) ensure() {
	if _, err := os.Lstat(services.ResolverSocket); err == nil && s.listener != nil {
		return
	}
	s.close()
	_ = os.Remove(services.ResolverSocket) // A killed agent leaves it behind.
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: services.ResolverSocket})
	if err != nil {
		s.log.Warn("no container can start on a network with services", "error", err)
		return
	}
	s.listener = listener
	go s.serve(listener)
}

func (s *statusSocket) serve(listener *net.UnixListener) {
	const pause, writeTime = 50 * time.Millisecond, time.Second
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(pause) // The process may have run out of descriptors.
			continue
		}
		status := s.status()
		_ = conn.SetDeadline(time.Now().Add(writeTime))
		_ = json.NewEncoder(conn).Encode(status) // The caller asks again.
		_ = conn.Close()
	}
}

func (s *statusSocket) close() {
	if s.listener != nil {
		_ = s.listener.Close()
		s.listener = nil
	}
}
