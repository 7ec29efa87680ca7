"""What is known of the back ends. No I/O: others write facts here, and the scheduler reads them."""
