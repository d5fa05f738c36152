package firewalld

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/godbus/dbus/v5"

	"nomad-bridge-cni/internal/linux/nft"
)

const (
	service    = "org.fedoraproject.FirewallD1"
	mainPath   = dbus.ObjectPath("/org/fedoraproject/FirewallD1")
	configPath = mainPath + "/config"

	// callTime bounds a call. firewalld answers none while it reloads.
	callTime   = 10 * time.Second
	reloadTime = time.Minute
)

// Instance identifies firewalld's nftables table, which every start and reload makes
// anew. It is 0 if there is none: with its iptables backend, our own accepts come
// before its rules.
func Instance(conn *nft.Conn) uint64 {
	// The second table stands in for the first during a reload.
	for _, table := range []string{"firewalld", "firewalld_policy_drop"} {
		if handle := conn.TableHandle(table); handle != 0 {
			return handle
		}
	}
	return 0
}

// bus is a connection to firewalld. After a failure its calls do nothing, so that a
// firewalld that hangs is waited for only once.
type bus struct {
	ctx  context.Context
	conn *dbus.Conn
	err  error
}

// connect returns a bus that has failed already if there is no connection.
func connect(ctx context.Context) (b *bus, disconnect func()) {
	life, disconnect := context.WithCancel(ctx)
	slow := time.AfterFunc(callTime, disconnect)
	defer slow.Stop()
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(life))
	if err != nil {
		err = fmt.Errorf("cannot reach firewalld on the system D-Bus: %w", err)
	}
	return &bus{ctx: ctx, conn: conn, err: err}, disconnect
}

// try calls a method, whose name is relative to the service's. It never has the bus
// start firewalld.
func (b *bus) try(limit time.Duration, path dbus.ObjectPath, method string, args ...any) *dbus.Call {
	if b.err != nil {
		return &dbus.Call{Err: b.err}
	}
	ctx, cancel := context.WithTimeout(b.ctx, limit)
	defer cancel()
	call := b.conn.Object(service, path).CallWithContext(ctx, service+"."+method, dbus.FlagNoAutoStart, args...)
	if call.Err != nil {
		call.Err = fmt.Errorf("firewalld: %s: %w", method, call.Err)
		if _, answered := errors.AsType[dbus.Error](call.Err); !answered {
			b.err = call.Err
		}
	}
	return call
}

// do calls a method that changes something. A refusal leaves the bus usable.
func (b *bus) do(path dbus.ObjectPath, method string, args ...any) error {
	return b.try(callTime, path, method, args...).Err
}

// ask calls a method that returns one value. Any error fails the bus, since nothing
// may be decided without the answer.
func ask[T any](b *bus, path dbus.ObjectPath, method string, args ...any) (answer T) {
	b.err = b.try(callTime, path, method, args...).Store(&answer)
	return answer
}
