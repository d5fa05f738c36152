# The database. It maps no port, so nothing on the LAN can reach it. BusyBox stands in for a real one.
job "db" {
  namespace = "shop"

  group "db" {
    shutdown_delay = "2s"

    network {
      mode = "cni/mesh"
    }

    service {
      provider     = "nomad"
      name         = "db"
      address_mode = "alloc"
      port         = "5432"

      check {
        type         = "tcp"
        address_mode = "alloc"
        interval     = "2s"
        timeout      = "2s"
      }
    }

    task "db" {
      driver = "docker"

      config {
        image = "busybox:1.37"
        init  = true
        args  = ["httpd", "-f", "-p", "5432", "-h", "/local"]
      }

      template {
        destination = "local/stock"
        data        = "42 apples\n"
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
