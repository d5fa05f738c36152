// Package fdstore leaves sockets with systemd, which hands them to the service's next process. The
// kernel goes on queueing packets and connections in between. Without systemd it does nothing.
//
// The unit needs FileDescriptorStoreMax. systemd closes the sockets when the service is stopped.
package fdstore
